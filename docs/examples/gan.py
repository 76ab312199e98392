"""Train a GAN on points around a ring, with three critic steps for each of the generator's."""

import sys

import torch
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

import traincore

folder = sys.argv[1] if len(sys.argv) > 1 else "runs/gan"
traincore.seed(0)
torch.set_num_threads(1)  # more only slow a model this small

angles = torch.rand(2048) * 2 * torch.pi
points = torch.stack([angles.cos(), angles.sin()], dim=1) * 2 + 0.05 * torch.randn(2048, 2)
loader = DataLoader(points, batch_size=64, shuffle=True)


def network(inputs, outputs):
    layers = [nn.Linear(inputs, 64), nn.LeakyReLU(0.2), nn.Linear(64, 64), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Linear(64, outputs))


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


generator, critic = network(4, 2), network(2, 1)
generator_optimizer = torch.optim.Adam(generator.parameters(), lr=2e-3, betas=(0.5, 0.9))
critic_optimizer = torch.optim.Adam(critic.parameters(), lr=2e-3, betas=(0.5, 0.9))
state = {
    "generator": generator,
    "critic": critic,
    "generator_optimizer": generator_optimizer,
    "critic_optimizer": critic_optimizer,
}

with traincore.Run(folder, state=state) as run:
    for _ in run.epochs(40):
        # Python's own `enumerate` would count from 0 again after a resume in mid-epoch.
        for i, real in run.train(loader, enumerate=True):
            fake = generator(torch.randn(len(real), 4))
            critic_loss = softplus(-critic(real)).mean() + softplus(critic(fake.detach())).mean()
            update(critic_optimizer, critic_loss)
            run.log({"critic_loss": critic_loss})
            if i % 3 == 0:
                generator_loss = softplus(-critic(fake)).mean()
                update(generator_optimizer, generator_loss)
                run.log({"generator_loss": generator_loss})

with torch.no_grad():
    radii = generator(torch.randn(1000, 4)).norm(dim=1)
print(f"The ring's radius is 2. That of the samples is {radii.mean():.2f} ± {radii.std():.2f}.")
