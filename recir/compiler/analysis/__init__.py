"""What the passes need to know about a program. Nothing here changes one."""
