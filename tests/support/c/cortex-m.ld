/* The memory of qemu's MPS2 boards. */
ENTRY(_start)
SECTIONS {
  .text 0 : { KEEP(*(.vectors)) *(.text*) }
  .rodata : { *(.rodata*) }
  .bss 0x20000000 (NOLOAD) : { *(.bss*) *(COMMON) }
  /DISCARD/ : { *(.ARM.exidx*) *(.note*) }
}
ASSERT(SIZEOF(.bss) < 0x380000, "the board's memory is too small")
