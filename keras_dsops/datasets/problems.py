"""What both formats say of a batch that cannot be made."""

CHANGED_ROWS = (
    '`transform` or `augment` changes the number of rows, so those that `remainder="pad"` adds cannot be told apart. '
    'Use `remainder="keep"`.'
)
DRAW_FROM_SEED = "Let it draw only from its `seed`, or only when `training` is true."
TAKE_TRAINING = "Give it an argument `training`, and let it draw only when that is true."


def no_label_message(name: str) -> str:
    return (
        f"A record has no label: its {name!r} is -1, as in a test split of TFDS. `predict` needs none. "
        f'To leave such records out, pass `where=lambda f: f["{name}"] >= 0`.'
    )


def wrapped_message(part: str, backend: str) -> str:
    return (
        f"{part} holds an integer beyond 32 bits, which the {backend} backend would wrap. "
        "Hash, look up or cast it with `transform=`, or leave it out with `inputs=`."
    )


def check_side_by_side(names: list[str], has_one_shape: list[bool], is_string: list[bool]) -> None:
    for name, is_fixed, own in zip(names, has_one_shape, is_string, strict=True):
        if not is_fixed:
            raise ValueError(f"Feature {name!r} varies in length, so it cannot be put beside others. Use a dict.")
        if own != is_string[0]:
            raise ValueError(
                f"Features {names[0]!r} and {name!r} cannot be put side by side, as one holds strings. "
                "Use a dict, such as {'numbers': [...], 'text': ...}."
            )


def short_vector_error(name: str, size: int) -> ValueError:
    return ValueError(
        f"Feature {name!r} varies in length, but the model takes {size} values, so shorter ones would be filled with "
        f"zeros. To find those records, build the dataset with `features=train.schema`. To pad them, pass "
        f"`features={{{name!r}: keras_dsops.Padded({size})}}`."
    )
