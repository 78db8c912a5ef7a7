

/* The inputs and outputs lie inside the arena, and ${name}_run takes no other addresses for them.
   They may overlap: a run may overwrite the inputs, and filling those may overwrite the outputs. */
${macros}