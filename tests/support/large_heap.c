/* newlib wants the heap under the stack, where qemu's mps3-an547 has only 512 KiB. */
#include <stddef.h>

extern char end[];

void *_sbrk(ptrdiff_t bytes)
{
    static char *next = end;
    return (next += bytes) - bytes;
}
