# For each method that was compared with outside code, what was compared. The figures of the
# standard tables are in published/.
agem: "Its projection equals Mammoth's on stored gradients."
gem: "Its projection equals that of the quadprog solver, which its authors use, on stored gradients."
