//! The builds that a run measures by turns, and the table that shows their figures side by side.

use std::path::PathBuf;

use rouse_tests::{process::OTHER_BUILD, samples::Samples};

/// One build of Rouse. It is this checkout's unless it has a folder.
pub struct Build(pub Option<PathBuf>);

impl Build {
    /// Runs a future in which every `rouse` that is started is this build's.
    pub async fn runs<T>(&self, future: impl Future<Output = T>) -> T {
        match &self.0 {
            Some(folder) => OTHER_BUILD.scope(folder.clone(), future).await,
            None => future.await,
        }
    }
}

/// Starts something once for each build, in the builds' order.
pub async fn start_each<T>(builds: &[Build], start: impl AsyncFn() -> T) -> Vec<T> {
    let mut started = Vec::new();
    for build in builds {
        started.push(build.runs(start()).await);
    }
    started
}

/// One row of the table, which has the samples of each build.
pub struct Figure {
    name: String,
    decimals: usize,
    /// The samples of this checkout's build come first.
    pub builds: Vec<Samples>,
    /// What the same work costs with no Rouse in it, if that can be measured.
    pub floor: Option<Samples>,
}

impl Figure {
    pub fn new(name: impl Into<String>, decimals: usize, builds: &[Build]) -> Self {
        let builds = vec![Samples::default(); builds.len()];
        Self { name: name.into(), decimals, builds, floor: None }
    }

    pub fn add_to_floor(&mut self, value: f64) {
        self.floor.get_or_insert_default().add(value);
    }

    pub fn print(&self) {
        let Self { name, decimals, builds, floor } = self;
        let own = builds[0].median_and_range(*decimals);
        let other = builds.get(1).map(|other| {
            let ratio = builds[0].median() / other.median();
            format!(" {} | {ratio:.2} |", other.median_and_range(*decimals))
        });
        let floor = floor.as_ref().map(|floor| format!("{:.decimals$}", floor.median()));
        println!("| {name} | {own} |{} {} |", other.unwrap_or_default(), floor.unwrap_or_default());
    }
}

/// Prints the head of a table of [`Figure`]s.
pub fn print_head(title: &str, builds: &[Build]) {
    match builds.len() {
        1 => println!("\n| {title} | Median (range) | Floor |\n|---|---|---|"),
        _ => println!(
            "\n| {title} | This build | The other | Ratio | Floor |\n|---|---|---|---|---|"
        ),
    }
}
