"""The machine under a job: its disks, its launcher, and the units of its sizes and times."""
