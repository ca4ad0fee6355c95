"""Does the dispatcher's work in a slot, in a process of its own or in a shared one."""
