// Values that vary along one axis only, such as a bias. The warpgroup fetches a tile's worth before the main loop,
// computes each position once after it, and shares the results through shared memory.
#pragma once
#include "tile.cuh"

namespace fxfuse {

// Elements as they were loaded. They are converted only when read, so that nothing waits for the load before then.
template <class T, int COUNT> struct Fetched {
  T raw[COUNT];

  DEVICE auto operator[](int e) const {
    T element = raw[e];
    if constexpr (sizeof(T) == 2) asm volatile("" : "+h"(element.bits));
    return widen(element);
  }
};

template <class T, bool ALIGNED> DEVICE Fetched<T, 1> fetch(const Tensor<T, ALIGNED>& scalar) { return {*scalar.data}; }

// A thread's own positions. SPAN columns share an element of the tensor.
template <Axis AXIS, int SPAN = 1, class G, class T, bool ALIGNED, int PERIOD, int HALF>
DEVICE auto fetch(const Tile<G>& tile, const Tensor<T, ALIGNED, PERIOD, HALF>& tensor) {
  Fetched<T, Direction<G, AXIS>::PER_THREAD> fetched;
  UNROLL for (int e = 0; e < Direction<G, AXIS>::PER_THREAD; ++e) {
    const int wanted = tile.template origin<AXIS>() + Direction<G, AXIS>::own_position(e);
    const u32 position = min(wanted, tile.template limit<AXIS>() - 1);
    fetched.raw[e] = AXIS == ROWS ? tensor.at(position, 0) : tensor.at(0, position / SPAN);
  }
  return fetched;
}

template <class G, Axis AXIS, class T> struct alignas(16) SharedVector {
  using D = Direction<G, AXIS>;
  T values[D::LENGTH];

  DEVICE void publish(int e, T value) {
    const int position = D::own_position(e);
    if (position < D::LENGTH) values[position] = value;
  }
  DEVICE T at(const Tile<G>& tile, Strip strip, int e) const {
    if constexpr (!D::IS_J) return values[tile.template local<AXIS>(strip, e)];
    else return reinterpret_cast<const Packet<T, 2>&>(values[tile.template local<AXIS>(strip, e & ~1)])[e % 2];
  }
};

}  // namespace fxfuse
