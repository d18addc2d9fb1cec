#include <lossd/client.h>

#include <iostream>

int main(int argc, char** argv) {
  using lossd::DType;
  using lossd::Tensor;

  lossd::Client client(argc > 1 ? argv[1] : "127.0.0.1:50051");
  const std::vector<float> logits = {2.0F, 0.5F, -1.0F, 0.0F, 1.0F, 0.0F};
  const std::vector<int64_t> labels = {0, 2};
  const auto result = client.Compute({
      .op = "cross_entropy",
      .arguments = {{"input", Tensor::Borrow(DType::kFloat32, {2, 3}, logits)},
                    {"target", Tensor::Borrow(DType::kInt64, {2}, labels)}},
      .options = {{"label_smoothing", 0.1}},
      .wrt = {"input"},
  });
  if (!result.ok()) {
    std::cerr << result.error().Message() << '\n';
    return 1;
  }
  std::cout << result->output->values<float>()[0] << " on " << result->device << '\n';
}
