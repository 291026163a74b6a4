"""Random valid nodes. Each family aims at one part of the compiler."""

from .aimed import Big, Deep, Heads, Matvec, Merge, Shift, Tails, Twins
from .cell import Cell
from .dialect import Delay, Dialect, Far, Network, Scan
from .history import History
from .integers import Bytes, Cache, Integers
from .product import Product
from .stencil import Stencil
from .wild import Wild

FAMILIES = {
    family.__name__.lower(): family
    for family in (
        *(Cell, Wild, Shift, Twins, Merge, Matvec, Big, Heads, Deep, Tails),
        *(History, Stencil, Product),
        *(Dialect, Far, Scan, Delay, Network),
        *(Integers, Cache, Bytes),
    )
}
