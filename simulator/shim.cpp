// Makes torch's C++ side accept tensors on "cuda:0" without a driver, and can be switched off again.

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstring>

namespace {

const c10::Device kDevice(c10::kCUDA, 0);
const c10::Stream kStream(c10::Stream::DEFAULT, kDevice);

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return false; }
};

struct Guard final : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return kStream; }
  c10::Stream getDefaultStream(c10::Device) const override { return kStream; }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return kStream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

Hooks spare_hooks;
const Guard simulated_guard;
const c10::impl::DeviceGuardImplInterface* spare_guard = &simulated_guard;

}  // namespace

// One call switches the simulation on, and the next switches it off.
extern "C" void toggle() {
  auto& guard = c10::impl::device_guard_impl_registry[static_cast<size_t>(c10::kCUDA)];
  spare_guard = guard.exchange(spare_guard);

  // torch makes its hooks once, on import. They have no state, so it is enough to exchange the
  // two objects' pointers to their virtual functions.
  void* in_use = const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks());
  void* spare = &spare_hooks;
  void* table;
  std::memcpy(&table, in_use, sizeof table);
  std::memcpy(in_use, spare, sizeof table);
  std::memcpy(spare, &table, sizeof table);
}
