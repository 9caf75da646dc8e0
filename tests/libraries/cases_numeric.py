"""Numeric libraries, with their generators and their pools of native threads."""

from case import Case

CASES = {
    "numpy": Case(
        "numpy numpy.random",
        """
        import numpy as np
        dice, at_import = np.random.default_rng(), np.random.rand()
        square = np.ones((300, 300)) @ np.ones((300, 300))
        def same(): return (square @ square).sum()
        def own(): return {"generator": dice.random(), "at import": at_import, "later": np.random.rand()}
        """,
        expect=300.0**5,
    ),
    "numpy-seeded": Case(
        "numpy numpy.random",
        """
        import random
        import numpy as np
        random.seed(1)
        np.random.seed(1)
        np.seterr(all="raise")
        np.set_printoptions(precision=2)
        def same(): return [random.random(), str(np.random.rand(2)), np.geterr()]
        """,
    ),
    "pandas": Case(
        "pandas",
        """
        import pandas as pd
        pd.set_option("display.max_rows", 7)
        table = pd.DataFrame({"kind": ["a", "b"] * 500, "size": range(1000)})
        def same(): return [pd.get_option("display.max_rows"), table.groupby("kind")["size"].sum().tolist()]
        def own(): return {"sample": str(table.sample(8).index.tolist())}
        """,
        expect=[7, [249500, 250000]],
        heavy=True,
    ),
    "scipy": Case(
        "scipy.stats scipy.linalg",
        """
        from scipy import linalg, stats
        noise = stats.norm(0, 1)
        def same(): return round(linalg.det([[1, 2], [3, 4]]))
        def own(): return {"frozen": noise.rvs(), "shared": stats.uniform.rvs()}
        """,
        expect=-2,
        heavy=True,
    ),
    "scikit-learn": Case(
        "numpy scipy.linalg sklearn sklearn.cluster",
        """
        from sklearn.cluster import KMeans
        from sklearn.datasets import make_blobs
        points, _ = make_blobs(2000, random_state=0)
        model = KMeans(3, random_state=0).fit(points)  # which starts OpenMP's threads
        def same(): return model.predict(points)[:20].tolist()
        def own(): return {"point": make_blobs(1)[0][0, 0]}
        """,
        heavy=True,
    ),
    "threads-limited-before-the-import": Case(
        "numpy threadpoolctl",
        """
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        import numpy, threadpoolctl
        def same(): return [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
        """,
        expect=[1],
        left="numpy",  # it reads the variable as it is imported
        heavy=True,
    ),
    "polars": Case(
        "polars",
        """
        import polars as pl
        table = pl.DataFrame({"size": range(100_000)}).with_columns(kind=pl.col("size") % 2)
        def same(): return table.lazy().group_by("kind").len().collect()["len"].to_list()
        def own(): return {"sample": str(table.sample(4)["size"].to_list())}
        """,
        expect=[50_000, 50_000],
        left="polars",  # its allocator keeps a thread
        heavy=True,
    ),
    "torch": Case(
        "torch",
        """
        import torch
        model = torch.nn.Linear(300, 300)
        square = torch.ones(300, 300) @ torch.ones(300, 300)
        def same(): return [(square @ square)[0, 0].item(), torch.get_num_threads()]
        def own(): return {"weights": str(model.bias[:3].tolist()), "later": str(torch.rand(3).tolist())}
        """,
        heavy=True,
    ),
    "torch-seeded": Case(
        "torch",
        """
        import torch
        torch.manual_seed(1)
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        def same(): return [torch.rand(2).tolist(), torch.get_num_threads(), torch.is_grad_enabled()]
        """,
        heavy=True,
    ),
    "matplotlib": Case(
        "matplotlib matplotlib.pyplot",
        """
        import io
        import matplotlib
        matplotlib.use("svg")
        import matplotlib.pyplot as plt
        def same():
            figure, axes = plt.subplots()
            (line,) = axes.plot([1, 2])
            figure.savefig(picture := io.StringIO())
            return [matplotlib.get_backend(), line.get_linewidth(), "<svg" in picture.getvalue()]
        """,
        expect=["svg", 7.0, True],
        files={"matplotlibrc": "lines.linewidth: 7"},
        heavy=True,
    ),
}
