//! What the conformance suite does not reach on a device's own settings: the kernels of a GPU where
//! there is only a processor, and the program cache.

use std::fs;

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use ninfer_opencl::{OpenCl, Options};

type Outcome = Result<(), Failed>;
type Test = (&'static str, fn() -> Outcome);

fn main() {
    let tests: [Test; 2] = [
        ("the_kernels_of_a_gpu_conform", as_gpu),
        ("programs_are_cached_and_a_damaged_entry_is_replaced", cached),
    ];
    let trial = |(name, test): Test| {
        Trial::ignorable_test(name, move || match ninfer_opencl::devices() {
            Ok(_) => test().map(|()| Completion::Completed),
            Err(reason) => Ok(Completion::ignored_with(reason.to_string())),
        })
    };
    libtest_mimic::run(&Arguments::from_args(), tests.map(trial).into()).exit()
}

fn conform(options: Options, names: &[&str]) -> Outcome {
    let device = OpenCl::open_with(None, options)?;
    let cases = ninfer_conformance::cases();
    for name in names {
        let case = cases.iter().find(|case| case.name() == *name).ok_or("no such case")?;
        case.run(&device).map_err(|failure| format!("{name}: {failure}"))?;
    }
    Ok(())
}

fn as_gpu() -> Outcome {
    let options = Options { as_gpu: true, ..Options::default() };
    conform(options, &["linear/q4/ragged-swiglu", "experts/unshared", "attention/k8v4/2x2x75"])
}

fn cached() -> Outcome {
    let folder = tempfile::tempdir()?;
    let run = || -> Result<_, Failed> {
        conform(Options { cache: Some(folder.path().into()), ..Options::default() }, &["gather"])?;
        let mut entries = fs::read_dir(&folder)?.collect::<Result<Vec<_>, _>>()?;
        entries.retain(|entry| entry.file_name().to_string_lossy().starts_with("rows"));
        let [entry] = &entries[..] else { return Err(format!("{entries:?}").into()) };
        Ok((entry.path(), entry.metadata()?))
    };
    let (path, first) = run()?;
    assert_eq!(run()?.1.modified()?, first.modified()?);
    fs::write(&path, &fs::read(&path)?[..100])?;
    assert!(run()?.1.len() > 100);
    Ok(())
}
