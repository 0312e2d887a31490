//! The results as Markdown tables and as a plot.

/// Workload, threads, contender, and nanoseconds for an allocation and its free.
#[derive(Default)]
pub struct Results(pub Vec<(String, usize, &'static str, f64)>);

/// Each of ours, and the peers whose best it is compared with.
const COMPARISONS: [(&str, &[&str]); 6] = [
    ("umpool-dyn", &["mimalloc", "jemalloc"]),
    ("umpool", &["mimalloc", "jemalloc"]),
    ("umpool.so", &["mimalloc.so", "jemalloc.so"]),
    ("umpool", &["umf-disjoint", "umf-disjoint-tuned", "umf-scalable"]),
    ("disjoint", &["umf-disjoint"]),
    ("disjoint-tuned", &["umf-disjoint-tuned"]),
];

fn distinct<T: PartialEq>(items: impl Iterator<Item = T>) -> Vec<T> {
    items.fold(Vec::new(), |mut seen, item| {
        if !seen.contains(&item) {
            seen.push(item);
        }
        seen
    })
}

impl Results {
    fn get(&self, workload: &str, threads: usize, name: &str) -> Option<f64> {
        self.0.iter().find(|row| (&*row.0, row.1, row.2) == (workload, threads, name)).map(|row| row.3)
    }

    fn workloads(&self) -> Vec<&str> {
        distinct(self.0.iter().map(|row| &*row.0))
    }

    fn row(&self, label: &str, places: usize, cell: impl Fn(&str) -> Option<f64>) {
        let cells: Vec<_> = self.workloads().into_iter().map(cell).collect();
        let logs: Vec<f64> = cells.iter().flatten().map(|value| value.ln()).collect();
        if !logs.is_empty() {
            let mean = (logs.iter().sum::<f64>() / logs.len() as f64).exp();
            let text: Vec<_> = cells
                .into_iter()
                .chain([Some(mean)])
                .map(|cell| cell.map_or("".into(), |value| format!("{value:.places$}")))
                .collect();
            println!("| {label} | {} |", text.join(" | "));
        }
    }

    pub fn print(&self) {
        let header = |title: &str| {
            println!(
                "\n| {title} | {} | geomean |\n|---{}|",
                self.workloads().join(" | "),
                "|--:".repeat(self.workloads().len() + 1)
            )
        };
        header("ns per pair");
        distinct(self.0.iter().map(|row| row.2))
            .into_iter()
            .for_each(|name| self.row(name, 1, |workload| self.get(workload, 1, name)));
        header("Time over the best peer's");
        for (ours, peers) in COMPARISONS {
            let best =
                |workload: &str| peers.iter().filter_map(|peer| self.get(workload, 1, peer)).min_by(f64::total_cmp);
            self.row(&format!("{ours} / {}", peers.join(", ")), 2, |workload| {
                Some(self.get(workload, 1, ours)? / best(workload)?)
            });
        }
        header("Speed-up over one thread");
        for (threads, name) in distinct(self.0.iter().filter(|row| row.1 > 1).map(|row| (row.1, row.2))) {
            self.row(&format!("{name}, {threads} threads"), 1, |workload| {
                Some(self.get(workload, 1, name)? / self.get(workload, threads, name)?)
            });
        }
    }

    /// Bars on a log scale, as SVG.
    pub fn plot(&self) -> String {
        let shown = ["umpool", "mimalloc", "jemalloc", "system", "umf-disjoint-tuned", "umf-scalable"];
        let (mut marks, mut y) = (String::new(), 44);
        for workload in self.workloads() {
            marks += &format!("<text x='10' y='{}' font-weight='bold'>{workload}</text>\n", y + 11);
            for (name, time) in shown.iter().filter_map(|name| Some((name, self.get(workload, 1, name)?))) {
                let (width, color) =
                    (time.log10().max(0.02) * 110.0, if *name == "umpool" { "#0b6bcb" } else { "#9aa5b1" });
                marks += &format!("<text x='200' y='{}' text-anchor='end'>{name}</text>", y + 11);
                marks += &format!("<rect x='206' y='{y}' width='{width:.0}' height='13' fill='{color}'/>");
                marks += &format!("<text x='{:.0}' y='{}'>{time:.1}</text>\n", 212.0 + width, y + 11);
                y += 16;
            }
            y += 12;
        }
        format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='720' height='{y}' font-family='sans-serif' font-size='12'>\n\
             <rect width='100%' height='100%' fill='white'/>\n\
             <text x='10' y='24' font-size='15'>Nanoseconds for an allocation and its free (log scale from 1)</text>\n{marks}</svg>\n"
        )
    }
}
