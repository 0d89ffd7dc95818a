// Runs one edit with the CUDA kernels on the host. test_cuda_host.py writes it to standard input,
// and reads back the geometry and x's storage.
#include "shim.h"

#include <cstdio>
#include <deque>
#include <stdexcept>

#include "cuda/kernels.cuh"

namespace {

using namespace dlmengine;

int64_t read_int() {
  int64_t value;
  if (std::fread(&value, sizeof value, 1, stdin) != 1) throw std::runtime_error("input too short");
  return value;
}

// Each tensor has an allocation of its own exact size, for the address sanitizer.
std::deque<std::vector<char>> storages;

template <typename T, int N>
View<T, N> read_view() {
  View<T, N> view{};
  auto& storage = storages.emplace_back(read_int());
  if (storage.empty()) return view;
  view.data = reinterpret_cast<T*>(storage.data() + read_int());
  for (int64_t& stride : view.stride) stride = read_int();
  if (std::fread(storage.data(), storage.size(), 1, stdin) != 1) {
    throw std::runtime_error("input too short");
  }
  return view;
}

Edit read_edit() {
  Edit e{};
  e.dtype = static_cast<Dtype>(read_int());
  e.clamp = read_int();
  for (int64_t* size :
       {&e.batch, &e.length, &e.width, &e.table_rows, &e.table_steps, &e.attributes, &e.features}) {
    *size = read_int();
  }
  e.x = read_view<void, 3>();
  if (!e.x.data) e.x = {nullptr, {e.length * e.width, e.width, 1}};
  e.alpha = read_view<const float, 3>();
  e.row = read_view<const int64_t, 1>();
  e.step = read_view<const int64_t, 1>();
  e.delta = read_view<const float, 2>().data;
  e.w_enc = read_view<const float, 2>().data;
  e.b_enc = read_view<const float, 1>().data;
  e.w_dec = read_view<const float, 2>().data;
  e.mask = read_view<const bool, 2>();
  e.h = read_view<const float, 3>();
  e.scale = read_view<const float, 2>();
  return e;
}

}  // namespace

int main() try {
  cuda::Device device{};
  for (int* field : {&device.multiprocessors, &device.shared_bytes, &device.max_cluster}) {
    *field = static_cast<int>(read_int());
  }
  const Edit e = read_edit();
  const cuda::Geometry g = cuda::geometry_for(e, device);
  // With no tensors, the question is only how a contiguous x of this shape would be launched.
  if (e.x.data) {
    const cuda::Kernel kernel = cuda::kernel_for(e.dtype, g);
    shim::launch(g.blocks, g.cluster, cuda::kThreads, g.shared_bytes, [&] { kernel(e, g); });
  }
  const int64_t report[] = {static_cast<int64_t>(g.path), g.aligned, g.cluster, g.blocks};
  std::fwrite(report, sizeof report, 1, stdout);
  if (e.x.data) std::fwrite(storages[0].data(), storages[0].size(), 1, stdout);
  return 0;
} catch (const std::runtime_error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
