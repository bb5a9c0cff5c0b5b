//! Which row of the table of targets suits a card and its driver.

use std::sync::LazyLock;

use ninfer_plan::Table;

use crate::driver::Requirement;
use crate::{CardInfo, kernels};

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    Table::parse(include_str!("../../../nix/targets.toml")).expect("the build has read this table")
});

impl CardInfo {
    /// The package to use on it, such as `ninfer-sm86`, if there is one. It may need a newer driver.
    pub fn package(&self) -> Option<String> {
        self.best(&TABLE).map(|(package, _)| package)
    }

    /// What its owner should install.
    pub fn advice(&self) -> String {
        match self.best(&TABLE) {
            Some((package, needs)) if needs.cuda <= self.driver => format!("use {package}"),
            Some((package, Requirement { release, .. })) => {
                format!("use {package}, with driver {release} or newer")
            }
            None => "no CUDA package fits it, so use ninfer-cpu or --backend cpu".into(),
        }
    }

    /// The nearest SM that the driver loads, from the newest toolkit; or else what asks least of it.
    fn best(&self, table: &Table) -> Option<(String, Requirement)> {
        let fitting = table.rows().filter_map(|(name, row)| {
            let (sm, needs) = (row.sm.as_ref()?.to_string(), Requirement::of(row.cuda.as_ref()?));
            kernels::fits(&sm, self.capability).then(|| (name, kernels::capability(&sm), needs))
        });
        let fitting: Vec<_> = fitting.collect();
        let driver = fitting.iter().map(|(.., needs)| needs.cuda).min()?.max(self.driver);
        let loadable = fitting.into_iter().filter(|(.., needs)| needs.cuda <= driver);
        let (name, _, needs) = loadable.max_by_key(|&(_, sm, needs)| (sm, needs.cuda))?;
        Some((format!("ninfer-{name}"), needs))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Version;

    /// Both in tenths: 86 and 128 are capability 8.6 and CUDA 12.8.
    fn card(capability: u32, driver: u32) -> CardInfo {
        let [capability, driver] =
            [capability, driver].map(|it| Version { major: it / 10, minor: it % 10 });
        CardInfo { name: String::new(), capability, memory: 0, driver }
    }

    #[test]
    fn the_advice_suits_the_driver_or_names_the_one_needed() {
        for (capability, driver, advice) in [
            (86, 130, "use ninfer-sm86"),
            (89, 124, "use ninfer-sm89-cuda12"),
            (86, 122, "use ninfer-sm86-cuda12, with driver 550 or newer"),
            (120, 128, "use ninfer-sm120a, with driver 580 or newer"),
            (75, 130, "no CUDA package fits it, so use ninfer-cpu or --backend cpu"),
        ] {
            assert_eq!(card(capability, driver).advice(), advice);
        }
    }

    #[test]
    fn any_row_of_the_table_is_offered() {
        let table =
            Table::parse("sm100a = { platforms = [], sm = '100a', cuda = '13.1' }").unwrap();
        assert_eq!(card(100, 130).best(&table).unwrap().0, "ninfer-sm100a");
        assert_eq!(card(103, 130).best(&table), None);
    }
}
