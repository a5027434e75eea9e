"""Right-to-left text. A recognizer emits characters from left to right, and text is stored in logical order.

The reordering applies the levels of Unicode's bidirectional algorithm (UAX #9) to the visual order.
"""

from __future__ import annotations

import itertools
import unicodedata
from collections.abc import Sequence

BOUNDARY, LEFT, RIGHT, DIGIT, SEPARATOR, TERMINATOR, NEUTRAL = range(7)
_CLASSES = {"L": LEFT, "R": RIGHT, "AL": RIGHT, "EN": DIGIT, "AN": DIGIT}
_CLASSES |= {"ES": SEPARATOR, "CS": SEPARATOR, "ET": TERMINATOR}
_RIGHT_TO_LEFT_BLOCKS = range(0x590, 0x900)
_MIRRORED_PAIRS = ("()", "[]", "{}", "<>", "«»")
_MIN_RIGHT_TO_LEFT_SHARE = 0.2


def classify_label(label: str) -> int:
    """The empty label of the CTC blank is a BOUNDARY between lines."""
    if not label:
        return BOUNDARY
    category = unicodedata.bidirectional(label[0])
    if category == "NSM":  # a combining mark has the direction of its script
        return RIGHT if ord(label[0]) in _RIGHT_TO_LEFT_BLOCKS else LEFT
    return _CLASSES.get(category, NEUTRAL)


def is_right_to_left_dictionary(labels: Sequence[str]) -> bool:
    """Return True for a model of a right-to-left script, and False for a large dictionary with a few such letters."""
    classes = [*map(classify_label, labels)]
    return classes.count(RIGHT) > _MIN_RIGHT_TO_LEFT_SHARE * (classes.count(RIGHT) + classes.count(LEFT))


def list_mirrored_ids(labels: Sequence[str]) -> list[int]:
    """Return for each label the index of its mirror image, such as ")" for "(", or else its own index."""
    mirrored_ids = [*range(len(labels))]
    for opening, closing in (map(labels.index, pair) for pair in _MIRRORED_PAIRS if {*pair} <= {*labels}):
        mirrored_ids[opening], mirrored_ids[closing] = closing, opening
    return mirrored_ids


def reorder_line(labels: Sequence[str], label_ids: Sequence[int]) -> tuple[list[int], list[int]]:
    """Return the label ids of a line in logical order, and the index in `label_ids` of each."""
    classes = [classify_label(labels[i]) if 0 <= i < len(labels) else NEUTRAL for i in label_ids]
    order = [*range(len(classes))]
    if RIGHT not in classes:
        return [*label_ids], order
    levels = _resolve_levels(classes)
    for level in (2, 1):
        runs = itertools.groupby(order, [x >= level for x in levels].__getitem__)
        order = [index for is_reversed, run in runs for index in ([*run][::-1] if is_reversed else run)]
    mirrored_ids = dict(enumerate(list_mirrored_ids(labels)))
    return [mirrored_ids.get(label_ids[i], label_ids[i]) if levels[i] == 1 else label_ids[i] for i in order], order


def _resolve_levels(classes: list[int]) -> list[int]:
    base = RIGHT if classes.count(RIGHT) >= classes.count(LEFT) else LEFT
    padded = [BOUNDARY, *classes, BOUNDARY]
    classes = [
        DIGIT
        if previous == DIGIT and (current == TERMINATOR or (current, following) == (SEPARATOR, DIGIT))
        else current
        for previous, current, following in zip(padded, classes, padded[2:])
    ]
    # A digit has the direction of the nearest letter to its left.
    letter_directions = [*itertools.accumulate(classes, lambda a, b: b if b in (LEFT, RIGHT) else a, initial=base)][1:]
    next_directions, direction = list[int](), base
    for current, letter_direction in zip(classes[::-1], letter_directions[::-1]):
        direction = letter_direction if current in (LEFT, RIGHT, DIGIT) else direction
        next_directions.insert(0, direction)
    levels = []
    for current, before, after in zip(classes, letter_directions, next_directions):
        if (before if before == after else base) == RIGHT:
            levels.append(2 if current == DIGIT else 1)
        else:
            levels.append(2 if base == RIGHT else 0)
    return levels
