"""Actor-critic algorithms with centralised critics, for simultaneous-move agents."""
