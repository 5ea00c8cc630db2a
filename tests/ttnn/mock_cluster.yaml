# A made-up board. TT-NN asks for the chip's architecture before it lays out tiles, even on the host.
arch: {0: Wormhole}
chips: {0: [0, 0, 0, 0]}
chips_with_mmio: [0: 0]
ethernet_connections: []
harvesting: {0: {noc_translation: true, harvest_mask: 1}}
boards: [[{board_id: 0x0100018000000001}, {board_type: n150}, {chips: [0]}]]
