/* What every launcher that `normgen export` writes has in common. */
#ifndef NORMGEN_H
#define NORMGEN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The same type as cudaStream_t, so that a caller needs no CUDA header. */
typedef struct CUstream_st* normgen_stream;

/* After any but NORMGEN_OK and NORMGEN_CUDA_ERROR, nothing was launched or written. */
typedef enum normgen_status {
  NORMGEN_OK = 0,
  NORMGEN_BAD_SIZE = 1,
  NORMGEN_BAD_POINTER = 2,
  NORMGEN_OVERLAP = 3,
  NORMGEN_SMALL_WORKSPACE = 4,
  NORMGEN_WRONG_GPU = 5,
  NORMGEN_CUDA_ERROR = 6,
  NORMGEN_BAD_PARAMETER = 7,
  NORMGEN_BAD_STRIDE = 8
} normgen_status;

static inline const char* normgen_status_text(normgen_status status) {
  switch (status) {
    case NORMGEN_OK: return "no error";
    case NORMGEN_BAD_SIZE: return "no kernel was exported for these sizes; see the list in the op's header";
    case NORMGEN_BAD_POINTER: return "a pointer is null, or not aligned to 16 bytes (the workspace: 256)";
    case NORMGEN_OVERLAP: return "an array that is written overlaps itself or another; the op's header says which may be one";
    case NORMGEN_SMALL_WORKSPACE: return "the workspace is smaller than the _workspace_size function asks for";
    case NORMGEN_WRONG_GPU: return "no kernel was exported for the current GPU; export with its --arch";
    case NORMGEN_CUDA_ERROR: return "a CUDA call failed; cudaGetLastError() says why";
    case NORMGEN_BAD_PARAMETER: return "the probability of a dropout is outside 0 to 1";
    case NORMGEN_BAD_STRIDE: return "a stride is negative, odd in a 4-bit array, or leads 2^40 elements or further";
  }
  return "not a normgen_status";
}

#endif
