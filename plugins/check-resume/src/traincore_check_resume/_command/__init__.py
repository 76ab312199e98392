"""What runs in the command: it starts and kills the script, compares the traces and reports."""
