// Enough of CUDA to run the kernels' source on the host: a thread for each CUDA thread of one
// cluster, and the clusters in turn.
#pragma once

// The real number formats. They also define __device__ and its kin as nothing.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <bit>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <thread>
#include <vector>

#undef __launch_bounds__
#define __launch_bounds__(...)

inline thread_local uint3 threadIdx, blockIdx;

namespace shim {

class Barrier {
 public:
  explicit Barrier(int threads) { pthread_barrier_init(&barrier, nullptr, threads); }
  ~Barrier() { pthread_barrier_destroy(&barrier); }
  void wait() { pthread_barrier_wait(&barrier); }

 private:
  pthread_barrier_t barrier;
};

// A shuffle or a ballot orders no memory access on a GPU, so it must not hide a race here. The
// thread sanitizer ignores fences and futexes, and this uses nothing else to synchronise.
class Warp {
 public:
  // Returns what all the lanes offered, valid until the caller's next exchange.
  const std::atomic<unsigned>* exchange(unsigned value) {
    constexpr auto relaxed = std::memory_order_relaxed;
    const unsigned now = round.load(relaxed);
    offers[now % 2][threadIdx.x % 32].store(value, relaxed);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (arrived.fetch_add(1, relaxed) % 32 == 31) {
      std::atomic_thread_fence(std::memory_order_seq_cst);
      round.store(now + 1, relaxed);
      syscall(SYS_futex, &round, FUTEX_WAKE_PRIVATE, INT_MAX);
    }
    while (round.load(relaxed) == now) syscall(SYS_futex, &round, FUTEX_WAIT_PRIVATE, now, nullptr);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return offers[now % 2];
  }

 private:
  std::atomic<unsigned> round{0}, arrived{0}, offers[2][32];
};

struct Block {
  Block(int threads, size_t bytes) : barrier(threads), warps(threads / 32), memory(bytes) {}

  Barrier barrier;
  std::vector<Warp> warps;
  std::vector<char> memory;  // of the exact size, for the address sanitizer
  std::atomic<int> vote{0};
};

struct Cluster {
  Barrier barrier;
  std::vector<std::unique_ptr<Block>> blocks;
};

inline thread_local Block* block;
inline thread_local Cluster* cluster;

inline const std::atomic<unsigned>* exchange(unsigned lanes, unsigned value) {
  if (lanes != 0xffffffffu) std::abort();  // only whole warps are modelled
  return block->warps[threadIdx.x / 32].exchange(value);
}

// A thread that skips a barrier or a shuffle makes this hang.
template <typename Body>
void launch(unsigned blocks, int cluster_size, int threads, size_t shared_bytes, Body body) {
  if (blocks % cluster_size != 0) std::abort();
  Cluster shared{Barrier(cluster_size * threads), {}};
  for (int rank = 0; rank < cluster_size; ++rank) {
    shared.blocks.push_back(std::make_unique<Block>(threads, shared_bytes));
  }
  Barrier turn(cluster_size * threads);
  const auto run = [&](unsigned rank, unsigned thread) {
    cluster = &shared;
    block = shared.blocks[rank].get();
    threadIdx.x = thread;
    // Reading what nothing wrote gives NaN. Reading a block that has exited races with this.
    const auto spoil = [&] {
      if (thread == 0) std::memset(block->memory.data(), 0xff, shared_bytes);
      turn.wait();
    };
    spoil();
    for (blockIdx.x = rank; blockIdx.x < blocks; blockIdx.x += cluster_size) {
      body();
      block->barrier.wait();
      spoil();
    }
  };
  std::vector<std::jthread> pool;
  for (int i = 0; i < cluster_size * threads; ++i) pool.emplace_back(run, i / threads, i % threads);
}

}  // namespace shim

inline void __syncthreads() { shim::block->barrier.wait(); }

inline int __syncthreads_or(int mine) {
  if (mine) shim::block->vote.store(1, std::memory_order_relaxed);
  __syncthreads();
  const int any = shim::block->vote.load(std::memory_order_relaxed);
  __syncthreads();
  shim::block->vote.store(0, std::memory_order_relaxed);
  __syncthreads();
  return any;
}

inline unsigned __ballot_sync(unsigned lanes, bool mine) {
  const auto* offers = shim::exchange(lanes, mine);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane)
    bits |= offers[lane].load(std::memory_order_relaxed) << lane;
  return bits;
}

inline float __shfl_xor_sync(unsigned lanes, float mine, int flip) {
  const auto* offers = shim::exchange(lanes, std::bit_cast<unsigned>(mine));
  return std::bit_cast<float>(offers[threadIdx.x % 32 ^ flip].load(std::memory_order_relaxed));
}

inline int __popc(unsigned bits) { return std::popcount(bits); }

// What csrc/steer/cuda/block.cuh gives a device build.
namespace dlmengine::cuda {

inline float* shared_memory() { return reinterpret_cast<float*>(shim::block->memory.data()); }

inline void cluster_sync() { shim::cluster->barrier.wait(); }

inline const float* cluster_peer(float* mine, int rank) {
  const auto* peer = reinterpret_cast<float*>(shim::cluster->blocks.at(rank)->memory.data());
  return peer + (mine - shared_memory());
}

}  // namespace dlmengine::cuda
