"""Warns of pictures that would be moved apart, or decoded in every epoch, without the user knowing."""

from keras_dsops.messages import listing, warn
from keras_dsops.schema.features.mask import Mask
from keras_dsops.schema.features.picture import Picture
from keras_dsops.schema.schema import Schema, features_of


def check_pictures(schema: Schema, is_training: bool, is_cached: bool) -> None:
    pictures = (feature.decoder for feature in features_of(schema))
    leaders = [picture for picture in pictures if isinstance(picture, Picture) and not picture.leader]
    for image in (picture for picture in leaders if picture.can_lead):
        is_random, others = is_training and image.is_random, [each for each in leaders if each is not image]
        if not is_random:
            others = [each for each in others if isinstance(each.spec, Mask) and image.spec.resize in ("crop", "pad")]
        if others:
            warn(
                f"{image.name!r} is cropped, padded or flipped apart from {listing([each.name for each in others])}. "
                f"If they show one scene, give the others `like={image.name!r}`."
            )
            break
    for image in leaders if is_training and is_cached else ():
        if image.geometry.is_cropped_at_random and not image.geometry.prescale:
            warn(
                f"{image.name!r} is cropped at random, so the cache keeps it encoded, and each epoch decodes it again. "
                f"With `Image(..., prescale={max(image.geometry.size) * 8 // 7})` it would keep pixels, and be about "
                "five times as fast."
            )
