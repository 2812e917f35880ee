"""The four-rooms maze at one pixel per cell: the same information in a sixteenth of the pixels."""

from gymnasium import spaces, wrappers

import plywise


def make_four_rooms():
    space = spaces.Box(0, 255, (20, 20, 3), "uint8")
    return wrappers.TransformObservation(
        plywise.Maze("four-rooms"), lambda x: x[4:82:4, 4:82:4], space
    )
