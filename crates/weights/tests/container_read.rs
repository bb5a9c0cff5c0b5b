//! Reading `.ninfer` files that our own writer had no part in.

use std::path::Path;

use ninfer_weights::open;

#[test]
fn the_original_encoders_file_decodes_to_its_values() {
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data");
    if !data.exists() {
        return eprintln!("skipped: {} is absent", data.display());
    }
    let file = open(data.join("formats-v2.ninfer")).unwrap();
    let expected = open(data.join("formats-v2.expected.safetensors")).unwrap();
    assert_eq!(file.tensors().iter().count(), 11);
    for (name, tensor) in file.tensors().iter() {
        let expected = expected.tensors().get(name).unwrap();
        assert_eq!(tensor.shape(), expected.shape(), "{name}");
        assert_eq!(tensor.to_values(), expected.to_values(), "{name}");
    }
}
