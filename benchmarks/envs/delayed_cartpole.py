"""CartPole with a delay in each step, which models a remote simulator."""

import time

import gymnasium


class DelayedCartPole(gymnasium.Wrapper):
    def __init__(self, seconds=0.01):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.seconds = seconds

    def step(self, action):
        time.sleep(self.seconds)
        return super().step(action)
