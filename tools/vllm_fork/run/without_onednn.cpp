// Upstream's bindings refer to these functions, whose real definitions need oneDNN's source.
// When creating a handler throws, vLLM falls back to torch's own linear layer.
#include <torch/all.h>

using torch::Tensor;
using MaybeTensor = std::optional<Tensor>;

#define UNAVAILABLE \
  { throw std::runtime_error("the CPU testbed has no oneDNN"); }

int64_t create_onednn_mm_handler(const Tensor&, int64_t) UNAVAILABLE
int64_t create_onednn_scaled_mm_handler(const Tensor&, const Tensor&, at::ScalarType, bool, bool,
                                        int64_t) UNAVAILABLE
void onednn_mm(Tensor&, const Tensor&, const MaybeTensor&, const Tensor&) UNAVAILABLE
void onednn_scaled_mm(Tensor&, const Tensor&, const Tensor&, const MaybeTensor&,
                      const MaybeTensor&, const MaybeTensor&, const Tensor&) UNAVAILABLE
void static_scaled_int8_quant(Tensor&, const Tensor&, const Tensor&, const MaybeTensor&) UNAVAILABLE
void dynamic_scaled_int8_quant(Tensor&, const Tensor&, Tensor&, const MaybeTensor&) UNAVAILABLE

void release_dnnl_matmul_handler(int64_t) {}
bool is_onednn_acl_supported() { return false; }
