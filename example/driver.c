/* The made-up accelerator's driver. simulator.py builds it for the tests that are to fail. */
#include <unistd.h>

static void copy_to_device(volatile int *device, int value) { *device = value; }

static void wait_for_stream(void) {
    for (;;) sleep(1);
}

void null_pointer(void) { copy_to_device(0, 1); }

void deadlock(void) { wait_for_stream(); }
