#include "device/tensor_map.h"

#include <cudaTypedefs.h>

#include "device/gpu.h"

namespace jax_nvfp4 {

CUtensorMap encode_tensor_map(const BoxedMatrix& matrix) {
  // Looked up rather than linked, so that the module imports without a driver.
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr);
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  if (!encode) throw CudaError(cudaErrorCallRequiresNewerDriver);

  const cuuint64_t shape[] = {cuuint64_t(matrix.length), cuuint64_t(matrix.rows)};
  const cuuint64_t row_bytes[] = {2 * cuuint64_t(matrix.length)};
  const cuuint32_t box[] = {cuuint32_t(matrix.box_length), cuuint32_t(matrix.box_rows)};
  const cuuint32_t element_strides[] = {1, 1};
  const auto swizzle = matrix.box_length == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  CUtensorMap map;
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void*>(matrix.data), shape, row_bytes, box,
             element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) throw CudaError(cudaErrorInvalidValue);
  return map;
}

}  // namespace jax_nvfp4
