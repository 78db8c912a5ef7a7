/* Turns on the vector and floating-point units of a RISC-V core, which start out off. A real
   board's SDK may do this itself. */
__attribute__((constructor)) static void turn_units_on(void)
{
    enum { VECTORS = 1 << 9, FLOATS = 1 << 13 };
    __asm__ volatile(".option push\n .option arch, +zicsr\n csrs mstatus, %0\n .option pop"
                     :
                     : "r"(VECTORS | FLOATS));
}
