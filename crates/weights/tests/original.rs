//! A container that the C++ engine's own encoders wrote. It is not part of the repository, but kept
//! beside the checkout in `../shared/data`. Without it the test is skipped, and says why.

use std::path::Path;

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use ninfer_weights::open;

fn every_tensor_decodes_to_its_expected_values() -> Result<Completion, Failed> {
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data");
    let path = data.join("formats-v2.ninfer");
    if !path.exists() {
        return Ok(Completion::ignored_with(
            "no ../shared/data/formats-v2.ninfer beside the checkout",
        ));
    }
    let file = open(path)?;
    let expected = open(data.join("formats-v2.expected.safetensors"))?;
    assert_eq!(expected.tensors().iter().count(), 11);
    for (name, expected) in expected.tensors().iter() {
        let tensor = file.tensors().get(name)?;
        assert_eq!(tensor.shape(), expected.shape(), "{name}");
        assert_eq!(tensor.to_values(), expected.to_values(), "{name}");
    }
    Ok(Completion::Completed)
}

fn main() {
    let trial = Trial::ignorable_test(
        "every_tensor_decodes_to_its_expected_values",
        every_tensor_decodes_to_its_expected_values,
    );
    libtest_mimic::run(&Arguments::from_args(), vec![trial]).exit();
}
