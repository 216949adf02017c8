"""Finding, loading, adapting and quantising models."""
