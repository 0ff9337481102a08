"""The hottest part of a public profile, kept in a model's metadata as base64 text."""

import base64
import binascii

from ggufkit.container.model import Outline
from ggufkit.container.values import Value, text, u64
from ggufkit.errors import InputError
from ggufkit.ngram.format import PROFILE_PREFIX
from ggufkit.ngram.profile import Profile, decode_profile, encode_profile

MAX_EMBEDDED = 200_000  # n-grams, which take about 3 MiB


def profile_keys(profile: Profile, rows_in_use: int, heads: int) -> dict[str, Value]:
    return keys_for(profile.hottest(max(min(MAX_EMBEDDED, rows_in_use // heads), 1)))


def keys_for(profile: Profile) -> dict[str, Value]:
    """Return the keys that embed the whole of a profile."""
    assert profile.public, "a private profile is never embedded"
    data = base64.b64encode(b"".join(encode_profile(profile))).decode()
    return {
        f"{PROFILE_PREFIX}.tokens": u64(profile.tokens),
        f"{PROFILE_PREFIX}.ngrams": u64(profile.ngrams),
        f"{PROFILE_PREFIX}.data": text(data),
    }


def embedded_profile(model: Outline) -> Profile | None:
    keys = model.keys.under(PROFILE_PREFIX)
    if "data" not in keys:
        return None
    origin = f"the profile embedded in {model.path}"
    try:
        return decode_profile(base64.b64decode(keys.text("data").encode(errors="replace")), origin)
    except binascii.Error:
        raise InputError(f"{origin} is damaged. Give --profile or --corpus instead") from None
