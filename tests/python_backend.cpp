// The C++ half of a PrivateUse1 device, which torch supplies itself from 2.10 on. See python_backend.py.
#include <ATen/core/TensorBase.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/Dtype.h>

PyObject* THPVariable_Wrap(const at::TensorBase&);

namespace {
using namespace c10;
const Device DEVICE(kPrivateUse1, 0);

struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kPrivateUse1; }
  Device exchangeDevice(Device) const override { return DEVICE; }
  Device getDevice() const override { return DEVICE; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const override { return Stream(Stream::DEFAULT, DEVICE); }
  Stream exchangeStream(Stream) const override { return getStream(DEVICE); }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
};
}

extern "C" void register_device() {
  impl::DeviceGuardImplRegistrar(kPrivateUse1, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

extern "C" PyObject* empty_tensor(THPDtype* dtype) {
  Storage storage(Storage::use_byte_size_t{}, 0, DataPtr(nullptr, DEVICE));
  DispatchKeySet keys(DispatchKey::PrivateUse1);
  auto type = scalarTypeToTypeMeta(dtype->scalar_type);
  return THPVariable_Wrap(at::detail::make_tensor_base<TensorImpl>(std::move(storage), keys, type));
}
