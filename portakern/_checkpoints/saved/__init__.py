"""The format of `pk.models.save`. docs/saving.md specifies it, and every version reads it."""
