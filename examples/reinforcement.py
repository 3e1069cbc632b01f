"""An actor-critic that balances a pole, in several environments at once. The lines marked `# +` adopt Milepost.

It needs `pip install gymnasium`.
"""

import time

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import milepost  # +

ENVS = 8
ROLLOUT = 8
UPDATES = 300


def make_env():
    return lambda: gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))


torch.manual_seed(0)
envs = gym.vector.SyncVectorEnv([make_env() for _ in range(ENVS)])
agent = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 3))  # Two actions' logits, and the value.
optimizer = torch.optim.Adam(agent.parameters(), lr=0.005)
began = time.time()

world = milepost.Values(envs=envs, seen=envs.reset(seed=0)[0], entropy_bonus=0.02, allow_pickle=True)  # +
state = {"agent": agent, "optimizer": optimizer, "world": world}  # +
with milepost.start("reinforcement", state=state, save_every=20) as run:  # +
    for update in run.steps(UPDATES):  # +
        rollout = []
        for _ in range(ROLLOUT):
            output = agent(torch.from_numpy(world.seen))
            policy = torch.distributions.Categorical(logits=output[:, :2])
            action = policy.sample()
            world.seen, reward, ended, cut_off, info = envs.step(action.numpy())
            goes_on = torch.from_numpy(~(ended | cut_off))
            rollout.append((policy.log_prob(action), policy.entropy(), output[:, 2], torch.tensor(reward), goes_on))
            if "episode" in info:
                run.log({"return": np.mean(info["episode"]["r"][info["_episode"]])})  # +

        target = agent(torch.from_numpy(world.seen))[:, 2].detach()
        loss = torch.zeros(())
        for log_prob, entropy, value, reward, goes_on in reversed(rollout):
            target = 0.05 * reward.float() + 0.97 * target * goes_on
            advantage = target - value
            loss += (advantage.square() - log_prob * advantage.detach() - world.entropy_bonus * entropy).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        world.entropy_bonus *= 0.98
        run.log({"loss": loss, "SPS": update * ROLLOUT * ENVS / (time.time() - began)})  # +
        if update % 60 == 0:
            print(f"update {update}: loss {loss:.3f}")
