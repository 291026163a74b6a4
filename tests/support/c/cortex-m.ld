/* The memory of qemu's MPS2 boards. */
ENTRY(_start)
SECTIONS {
  .text 0 : { KEEP(*(.vectors)) *(.text*) }
  .rodata : { *(.rodata*) }
  .bss 0x20000000 (NOLOAD) : { *(.bss*) *(COMMON) }
  /DISCARD/ : { *(.ARM.exidx*) *(.note*) }
}
