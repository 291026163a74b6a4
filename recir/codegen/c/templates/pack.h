/* Makes a block from row-major floats: tensors[k] holds ${name}_weights[k].$conditions */
void ${name}_pack(void *weights, const float *const *tensors);
