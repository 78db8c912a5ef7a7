
/* The model has open sizes, and the SHAPE, SIZE and BYTES above are each tensor's largest.
   ${name}_run takes an array of the sizes. The caller sets the first GIVEN_SIZE_COUNT, each from 0
   to its MAX. The data decides the rest, which ${name}_run sets. Tensors are dense at their
   actual shapes. An output whose shape depends on the data needs room for its largest. */
#define ${NAME}_SIZE_COUNT ${count}
#define ${NAME}_GIVEN_SIZE_COUNT ${given}
${macros}

/* Writes the RANK sizes of a tensor to `shape`, and returns the number of its elements. Tensors
   count from 0: the inputs, then the outputs. */
int32_t ${name}_shape(const int32_t *sizes, int32_t tensor, int32_t *shape);
