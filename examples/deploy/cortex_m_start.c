/* The least that starts a C program on qemu's mps2-an386, a Cortex-M4 board. Files and arguments
   come from the host, through newlib's semihosting. A real board's SDK replaces all of this. */
#include <stdint.h>
#include <stdlib.h>

extern void _start(void);

static void reset(void)
{
#if defined __ARM_FP || defined __ARM_FEATURE_MVE
    *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20; /* turns floats and Helium on */
    __asm__ volatile("dsb\n isb");
#endif
    _start();
}

static void fault(void)
{
    _Exit(70);
}

/* The first stack, then the handlers of reset, NMI and hard faults. */
__attribute__((section(".vectors"), used)) static void (*const vectors[])(void) = {
    (void (*)(void))0x20008000, reset, fault, fault,
};
