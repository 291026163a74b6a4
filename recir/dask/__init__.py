"""A layer over Dask arrays. It needs the `dask` extra."""

from recir.errors import missing_extra

try:
    import dask.array  # noqa: F401
except ImportError as error:
    raise missing_extra("dask", "dask") from error

from recir.dask._run import run

__all__ = ["run"]
