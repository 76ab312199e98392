from traincore._cli import main

main(prog_name="traincore")
