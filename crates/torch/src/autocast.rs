//! `--compute-precision bf16`. `tch`'s own autocast is float16, and for CUDA alone.

use gradhive_core::settings::Precision;
use tch::Device;

// From ATen/autocast_mode.h. `c10::DeviceType` and `c10::ScalarType` are one byte each.
unsafe extern "C" {
    #[link_name = "_ZN2at8autocast20set_autocast_enabledEN3c1010DeviceTypeEb"]
    safe fn set_enabled(device: i8, enabled: bool);
    #[link_name = "_ZN2at8autocast18set_autocast_dtypeEN3c1010DeviceTypeENS1_10ScalarTypeE"]
    safe fn set_type(device: i8, scalar: i8);
    #[link_name = "_ZN2at8autocast19is_autocast_enabledEN3c1010DeviceTypeE"]
    safe fn is_enabled(device: i8) -> bool;
    #[link_name = "_ZN2at8autocast11clear_cacheEv"]
    safe fn clear_cache();
}

const BFLOAT16: i8 = 15;

/// While it lives, this thread's matrix products and convolutions run in bfloat16.
pub(crate) struct Autocast(i8);

impl Autocast {
    pub(crate) fn new(precision: Precision, device: Device) -> Option<Self> {
        (precision == Precision::Bf16).then(|| {
            let device = device.is_cuda().into();
            set_type(device, BFLOAT16);
            set_enabled(device, true);
            Self(device)
        })
    }

    pub(crate) fn is_on_for_cpu() -> bool {
        is_enabled(0)
    }
}

impl Drop for Autocast {
    fn drop(&mut self) {
        set_enabled(self.0, false);
        // It holds rounded copies of the weights, which the next pull replaces.
        clear_cache();
    }
}

#[cfg(test)]
mod tests {
    use tch::{Kind, Tensor};

    use super::*;

    #[test]
    fn products_are_bf16_for_a_while_and_no_old_weight_is_kept() {
        let weight = Tensor::ones([1, 1], (Kind::Float, Device::Cpu)).set_requires_grad(true);
        for value in [2.0, 3.0] {
            let _ = weight.detach().fill_(value);
            let _autocast = Autocast::new(Precision::Bf16, Device::Cpu);
            let square = weight.matmul(&weight);
            assert_eq!(
                (square.kind(), square.double_value(&[0, 0])),
                (Kind::BFloat16, value * value)
            );
        }
        assert_eq!(weight.matmul(&weight).kind(), Kind::Float);
    }
}
