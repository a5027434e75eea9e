// The Paddle kernel of the custom operator scaled_tanh: alpha * tanh(x), for float32 on the CPU.
#include <cmath>
#include <vector>

#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"

std::vector<paddle::Tensor> ComputeScaledTanh(const paddle::Tensor& x, float alpha) {
  paddle::Tensor out = paddle::experimental::empty_like(x);
  const float* input = x.data<float>();
  float* output = out.data<float>();
  for (int64_t index = 0; index < x.numel(); ++index) {
    output[index] = alpha * std::tanh(input[index]);
  }
  return {out};
}

PD_BUILD_OP(scaled_tanh).Inputs({"X"}).Outputs({"Out"}).Attrs({"alpha: float"}).SetKernelFn(PD_KERNEL(ComputeScaledTanh));
