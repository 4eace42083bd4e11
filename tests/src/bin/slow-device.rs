//! The device process of the `slow_device` suite.

fn main() -> anyhow::Result<()> {
    croupier_slow_device::run_device_process()
}
