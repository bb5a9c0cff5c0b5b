//! A container that the C++ engine's own encoders wrote. It is kept beside the checkout, in
//! `../shared/data`; without it the test is reported as ignored.

use std::path::Path;

use libtest_mimic::{Arguments, Trial};
use ninfer_weights::open;

fn main() {
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data");
    let absent = !data.join("formats-v2.ninfer").exists();
    let trial = Trial::test("every_tensor_decodes_to_its_expected_values", move || {
        let file = open(data.join("formats-v2.ninfer"))?;
        let expected = open(data.join("formats-v2.expected.safetensors"))?;
        assert_eq!(expected.tensors().iter().count(), 11);
        for (name, expected) in expected.tensors().iter() {
            let tensor = file.tensors().get(name)?;
            assert_eq!(tensor.shape(), expected.shape(), "{name}");
            assert_eq!(tensor.to_values(), expected.to_values(), "{name}");
        }
        Ok(())
    });
    libtest_mimic::run(&Arguments::from_args(), vec![trial.with_ignored_flag(absent)]).exit();
}
