"""An image, with the images, masks and boxes that are `like` it. One draw a record moves them all."""

from collections.abc import Sequence
from typing import Self

from keras_dsops.schema.feature import Feature
from keras_dsops.schema.pictures import Boxes, geometry_of, picture_in


class PictureGroup:
    """Each format decodes it in a subclass. The columns of its pictures hold as much as is the same in each epoch:

    | Randomness | Without a cache | With one |
    |---|---|---|
    | None | Finished pixels | The same |
    | Flips | Encoded bytes | Pixels that are finished but for the flip |
    | Crops | Encoded bytes | With `prescale`, prescaled pixels; else the bytes |

    A picture's column has an entry for each record, or for a clip, is ragged with one for each frame. Where pixels are
    kept, the column `sizes_key` has the sizes that their geometry follows from.
    """

    def __init__(self, members: Sequence[Feature], augment: bool, is_cached: bool) -> None:
        self.members = {each.name: each for each in members}
        self.pictures = {each.name: picture for each in members if (picture := picture_in(each))}
        self.boxes = [each for each in members if isinstance(each.spec, Boxes)]
        self.leader = next(name for name, picture in self.pictures.items() if not picture.leader)
        self.spec, self.sizes_key = geometry_of(self.pictures[self.leader]), f"\0{self.leader}"
        self.is_random = augment and self.members[self.leader].is_random
        self.is_cropped = self.is_random and self.spec.is_cropped_at_random
        can_keep_pixels = is_cached and (self.spec.prescale or not self.is_cropped)
        self.stays_encoded = self.spec.size is None or (self.is_random and not can_keep_pixels)

    @classmethod
    def all_of(cls, features: Sequence[Feature], augment: bool, is_cached: bool) -> list[Self]:
        members: dict[str, list[Feature]] = {}
        for feature in features:
            if part := feature if isinstance(feature.spec, Boxes) else picture_in(feature):
                members.setdefault((part.leader or part).name, []).append(feature)
        return [cls(each, augment, is_cached) for each in members.values()]

    def is_clip(self, name: str) -> bool:
        return self.members[name].list_length is not None
