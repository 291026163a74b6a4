/* A strided copy from a row-major tensor to the block. */
typedef struct {
  size_t tensor, source; /* which of the tensors, and the first of its elements */
  size_t start, target; /* the first byte of the packed array, and the first of its elements */
  int type;
  size_t sizes[$rank], source_strides[$rank], target_strides[$rank];
} rc_box;

static const rc_box rc_boxes[] = {$boxes
  {0, 0, 0, 0, 0, {0}, {0}, {0}}};

/* Returns 0 if the box's type cannot hold some value exactly. */
RC_NOINLINE int rc_pack_box(char *block, const float *tensor, const rc_box *box) {
  void *packed = block + box->start;
  size_t at[$rank], from = box->source, to = box->target, group = (size_t)-1;
  rc_i32 bits = 0, scale = 0;
  for (int axis = 0; axis < $rank; axis++) at[axis] = 0;
  for (;;) {
    int axis = $rank;
    switch (box->type) {$cases
    }
    if (bits < 0) return 0;
    do {
      if (--axis < 0) return 1;
      from += box->source_strides[axis];
      to += box->target_strides[axis];
      if (++at[axis] < box->sizes[axis]) break;
      from -= at[axis] * box->source_strides[axis];
      to -= at[axis] * box->target_strides[axis];
      at[axis] = 0;
    } while (1);
  }
}

/* Fills the block and tags it, or returns 0. The derived weights are computed first, in the part of
   the block that the tensors themselves then fill. */
RC_NOINLINE int rc_fill(void *weights, const float *const *tensors) {
  const rc_box *box = rc_boxes;
  float *block = (float *)weights, *work = block + $work;
  int fits = 1;
  rc_copy(block, 0, $filled);
  for (size_t k = 0; k != ${NAME}_WEIGHTS; k++)
    if (!tensors[k]) return 0;$derivations
  for (; box != rc_boxes + $derived; box++) rc_pack_box((char *)weights, work, box);
  rc_copy(work, 0, $work_size);
  for (; box->sizes[0]; box++) fits &= rc_pack_box((char *)weights, tensors[box->tensor], box);$checks
  if (fits) rc_copy(block, rc_header, 6);
  return fits;
}
$warm_up
void ${name}_pack(void *weights, const float *const *tensors) {
  const rc_mode mode = rc_enter();
  if ($fill(weights, tensors)) {
    const rc_u64 checksum = rc_block_checksum(weights);
    ((rc_u32x1_at *)weights)[6] = (rc_u32)checksum;
    ((rc_u32x1_at *)weights)[7] = (rc_u32)(checksum >> 32);
  }
  rc_leave(mode);
}
