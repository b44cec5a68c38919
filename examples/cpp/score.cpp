// Scores a packed batch with an exported bundle, with no Python in the process.
//
//   score BUNDLE BATCH
//
// BATCH is what Python's `torch.save(bundle.inputs(batch), path)` wrote. Each line of the output is
// a candidate: its exposure probability, then its click probability at an unknown position and at
// each position from 1.

#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <fstream>
#include <iostream>
#include <iterator>
#include <stdexcept>
#include <vector>

namespace {

std::vector<at::Tensor> read_batch(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error(path + ": cannot be read");
  const std::vector<char> bytes(std::istreambuf_iterator<char>(file), {});
  const auto arrays = torch::jit::pickle_load(bytes).toList();
  std::vector<at::Tensor> inputs;
  for (const c10::IValue array : arrays) inputs.push_back(array.toTensor());
  return inputs;
}

void print_rows(const at::Tensor& matrix) {
  const auto rows = matrix.accessor<float, 2>();
  for (int64_t row = 0; row < rows.size(0); ++row) {
    for (int64_t column = 0; column < rows.size(1); ++column) {
      std::cout << (column ? "," : "") << rows[row][column];
    }
    std::cout << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: score BUNDLE BATCH\n";
    return 2;
  }
  try {
    const c10::InferenceMode no_gradients;
    torch::inductor::AOTIModelPackageLoader bundle(argv[1]);
    const std::vector<at::Tensor> logits = bundle.run(read_batch(argv[2]));
    const at::Tensor &click = logits.at(0), &exposure = logits.at(1);
    print_rows(at::cat({exposure.unsqueeze(1), click}, 1).sigmoid().cpu());
  } catch (const c10::Error& error) {
    std::cerr << "error: " << error.what_without_backtrace() << '\n';
    return 2;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 2;
  }
}
