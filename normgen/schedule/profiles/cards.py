"""The figures of some cards, from their data sheets. They stand in where no device can be asked."""

from typing import NamedTuple

from normgen.schedule.profiles.profile import H100, MB, Profile


class Card(NamedTuple):
    arch: int
    profile: Profile


# The first of an architecture is its usual card.
CARDS = {
    "T4": Card(75, Profile(40, 1590, 320, 4 * MB)),
    "A100": Card(80, Profile(108, 1410, 2039, 20 * MB)),
    "A10": Card(86, Profile(72, 1695, 600, 6 * MB)),
    "Jetson Orin": Card(87, Profile(16, 1300, 205, 4 * MB)),
    "RTX 4090": Card(89, Profile(128, 2520, 1008, 72 * MB)),
    "L4": Card(89, Profile(58, 2040, 300, 48 * MB)),
    "H100": Card(90, H100),
    "H200": Card(90, Profile(132, 1980, 4814, 30 * MB)),
    "B200": Card(100, Profile(148, 1965, 7672, 63 * MB)),
    "Jetson Thor": Card(110, Profile(20, 1575, 273, 32 * MB)),
    "RTX 5090": Card(120, Profile(170, 2410, 1792, 96 * MB)),
    "DGX Spark": Card(121, Profile(48, 2418, 273, 24 * MB)),
}


def usual_profile(arch: int) -> Profile:
    """That of the architecture's usual card, or else of the nearest architecture before it."""
    return min(CARDS.values(), key=lambda card: (card.arch > arch, abs(arch - card.arch))).profile
