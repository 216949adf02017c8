# Cards that can be planned for without being at hand, as hardware.gpu_model.
# mib: total memory as nvidia-smi shows it.
# tflops: the maker's dense 16-bit tensor rate with fp32 accumulation.
# gb_s: memory bandwidth. pcie, nvlink: each link's rate one way. All in GB/s.
# also: another name that NVML gives it. sky: SkyPilot's. unified: its memory is the host's RAM.
t4: {name: Tesla T4, mib: 15360, capability: [7, 5], tflops: 65, gb_s: 300, pcie: 16, sky: T4}
v100_16gb: {name: V100 16GB, mib: 16384, capability: [7, 0], tflops: 125, gb_s: 900, pcie: 16, nvlink: 150, sky: V100}
v100_32gb: {name: V100 32GB, mib: 32768, capability: [7, 0], tflops: 125, gb_s: 900, pcie: 16, nvlink: 150, sky: V100-32GB}
v100_pcie_16gb: {name: V100 PCIe 16GB, mib: 16384, capability: [7, 0], tflops: 112, gb_s: 900, pcie: 16}
v100_pcie_32gb: {name: V100 PCIe 32GB, mib: 32768, capability: [7, 0], tflops: 112, gb_s: 900, pcie: 16}
a10: {name: A10, mib: 23028, capability: [8, 6], tflops: 125, gb_s: 600, pcie: 31, sky: A10}
a10g: {name: A10G, mib: 23028, capability: [8, 6], tflops: 70, gb_s: 600, pcie: 31, sky: A10G}
a30: {name: A30, mib: 24576, capability: [8, 0], tflops: 165, gb_s: 933, pcie: 31}
a40: {name: A40, mib: 46068, capability: [8, 6], tflops: 150, gb_s: 696, pcie: 31, sky: A40}
a100_40gb: {name: A100 40GB, mib: 40960, capability: [8, 0], tflops: 312, gb_s: 1555, pcie: 31, nvlink: 300, sky: A100}
a100_80gb: {name: A100 80GB, mib: 81920, capability: [8, 0], tflops: 312, gb_s: 2039, pcie: 31, nvlink: 300, sky: A100-80GB}
a800_80gb: {name: A800 80GB, mib: 81920, capability: [8, 0], tflops: 312, gb_s: 2039, pcie: 31, nvlink: 200}
l4: {name: L4, mib: 23034, capability: [8, 9], tflops: 121, gb_s: 300, pcie: 31, sky: L4}
l40: {name: L40, mib: 46068, capability: [8, 9], tflops: 181, gb_s: 864, pcie: 31, sky: L40}
l40s: {name: L40S, mib: 46068, capability: [8, 9], tflops: 362, gb_s: 864, pcie: 31, sky: L40S}
h100_80gb: {name: H100 80GB, mib: 81559, capability: [9, 0], tflops: 989, gb_s: 3350, pcie: 63, nvlink: 450, sky: H100}
h100_pcie: {name: H100 PCIe, mib: 81559, capability: [9, 0], tflops: 756, gb_s: 2000, pcie: 63}
h100_nvl: {name: H100 NVL, mib: 95830, capability: [9, 0], tflops: 835, gb_s: 3900, pcie: 63}
h100_96gb: {name: H100 96GB, also: NVIDIA H100, mib: 95830, capability: [9, 0], tflops: 835, gb_s: 2400, pcie: 63, nvlink: 450}  # no rate is published; the NVL's is a floor
gh200_96gb: {name: GH200, mib: 97871, capability: [9, 0], tflops: 989, gb_s: 4000, pcie: 63, nvlink: 450}
gh200_141gb: {name: GH200 144G, mib: 146831, capability: [9, 0], tflops: 989, gb_s: 4800, pcie: 63, nvlink: 450}
h200: {name: H200, mib: 143771, capability: [9, 0], tflops: 989, gb_s: 4800, pcie: 63, nvlink: 450, sky: H200}
h200_nvl: {name: H200 NVL, mib: 143771, capability: [9, 0], tflops: 835, gb_s: 4800, pcie: 63}
h800: {name: H800, mib: 81559, capability: [9, 0], tflops: 989, gb_s: 3350, pcie: 63, nvlink: 200}
h20: {name: H20, mib: 97871, capability: [9, 0], tflops: 148, gb_s: 4000, pcie: 63, nvlink: 450}
gb200: {name: GB200, mib: 189471, capability: [10, 0], tflops: 2500, gb_s: 8000, pcie: 450, nvlink: 900}  # its link to the host is NVLink-C2C
b300: {name: B300, also: NVIDIA B300 SXM6 AC, mib: 275040, capability: [10, 3], tflops: 2250, gb_s: 8000, pcie: 63, nvlink: 900}
gb10: {name: GB10, mib: 122570, capability: [12, 1], tflops: 100, gb_s: 273, pcie: 273, unified: true}  # no 16-bit rate is published; users measure about this
b200: {name: B200, mib: 183359, capability: [10, 0], tflops: 2250, gb_s: 8000, pcie: 63, nvlink: 900, sky: B200}
a4000: {name: RTX A4000, mib: 16376, capability: [8, 6], tflops: 77, gb_s: 448, pcie: 31}
a5000: {name: RTX A5000, mib: 24564, capability: [8, 6], tflops: 111, gb_s: 768, pcie: 31}
a6000: {name: RTX A6000, mib: 49140, capability: [8, 6], tflops: 155, gb_s: 768, pcie: 31}
rtx_6000_ada: {name: RTX 6000 Ada, mib: 49140, capability: [8, 9], tflops: 364, gb_s: 960, pcie: 31}
rtx_pro_6000: {name: RTX PRO 6000 Blackwell, mib: 97887, capability: [12, 0], tflops: 504, gb_s: 1792, pcie: 63}
rtx_pro_6000_max_q: {name: RTX PRO 6000 Blackwell Max-Q, mib: 97887, capability: [12, 0], tflops: 439, gb_s: 1792, pcie: 63}
rtx_2080ti: {name: RTX 2080 Ti, mib: 11264, capability: [7, 5], tflops: 54, gb_s: 616, pcie: 16}
rtx_3060: {name: RTX 3060, mib: 12288, capability: [8, 6], tflops: 25, gb_s: 360, pcie: 31}
rtx_3070: {name: RTX 3070, mib: 8192, capability: [8, 6], tflops: 41, gb_s: 448, pcie: 31}
rtx_3070ti: {name: RTX 3070 Ti, mib: 8192, capability: [8, 6], tflops: 43, gb_s: 608, pcie: 31}
rtx_3080: {name: RTX 3080, mib: 10240, capability: [8, 6], tflops: 60, gb_s: 760, pcie: 31}
rtx_3080ti: {name: RTX 3080 Ti, mib: 12288, capability: [8, 6], tflops: 68, gb_s: 912, pcie: 31}
rtx_3090: {name: RTX 3090, mib: 24576, capability: [8, 6], tflops: 71, gb_s: 936, pcie: 31}
rtx_4060ti: {name: RTX 4060 Ti, mib: 16380, capability: [8, 9], tflops: 44, gb_s: 288, pcie: 16}  # the 16 GB model
rtx_4080: {name: RTX 4080, mib: 16376, capability: [8, 9], tflops: 97, gb_s: 717, pcie: 31}
rtx_4090: {name: RTX 4090, mib: 24564, capability: [8, 9], tflops: 165, gb_s: 1008, pcie: 31}
rtx_5060ti: {name: RTX 5060 Ti, mib: 16311, capability: [12, 0], tflops: 47, gb_s: 448, pcie: 32}  # the 16 GB model
rtx_5080: {name: RTX 5080, mib: 16303, capability: [12, 0], tflops: 113, gb_s: 960, pcie: 63}
rtx_5090: {name: RTX 5090, mib: 32607, capability: [12, 0], tflops: 210, gb_s: 1792, pcie: 63}
