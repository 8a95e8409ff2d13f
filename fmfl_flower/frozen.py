"""The base of every settings block and stored record."""

from pydantic import BaseModel, ConfigDict


class Frozen(BaseModel):
    """Immutable, with no unknown keys and no NaN or infinity."""

    # Schemas are built on first use, which keeps `import fmfl_flower` quick.
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
