//! Workloads on a real cluster, which `make test-kubernetes` provides.

mod calls;
mod causes;
mod chart;
mod hazards;
mod labels;
mod leaving;
mod meshes;
mod needs;
mod preview;
mod routes;
mod sleep;
mod waking;
mod watches;

use rouse_tests::kubernetes::under_load;
