"""The live page of `milepost view`. Python renders all of it but the charts, which the browser draws with Bokeh."""
